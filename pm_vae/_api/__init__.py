"""The entry points, and the methods of a result. Options are resolved here."""
