"""Rows of data: wrapping, checking, summarizing and ordering them."""
