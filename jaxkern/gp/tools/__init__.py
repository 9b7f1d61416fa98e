"""What can be done with a posterior, beyond predicting."""
