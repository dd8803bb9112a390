"""Shows the extension what passes no c10d operator. One module for each part of torch."""
