"""Predictions, top-N lists and similar items from a fitted model, and the model's directory format."""
