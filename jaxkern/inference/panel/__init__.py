"""`Panel`: independent groups of rows, beside a few terms that they share."""
