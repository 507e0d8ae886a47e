"""What commands and notebooks do. Each job returns values, and prints nothing."""
