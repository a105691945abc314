"""The normalizations, one to a file, and the table of coefficients that instance and batch norm share."""
