"""The int8 pass, which `lowering` describes."""
