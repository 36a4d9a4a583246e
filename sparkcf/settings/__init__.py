"""Typed settings. Each default is defined once, beside its description and its valid range."""
