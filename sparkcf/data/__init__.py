"""Convert input tables to blocks of encoded events: id maps, cleaning, attributes, feedback rules and splits."""
