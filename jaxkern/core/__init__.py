"""Parameters and their paths, inputs, frames and dates, precision and errors."""
