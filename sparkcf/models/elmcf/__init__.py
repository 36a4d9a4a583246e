"""The ELMCF paper: an extreme learning machine for each item (`elmcf`), and its linear baseline (`lrcf`)."""
