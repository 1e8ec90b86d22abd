"""What stored networks look like: schemas, versions and checks. Imports no torch."""
