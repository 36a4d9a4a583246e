"""The MC+BCF paper: matrix completion, then a broad learning system (`mcbcf`, `bcf`)."""
