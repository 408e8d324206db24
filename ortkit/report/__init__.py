"""Each command's report: its stored format, its layout, and the renderers."""
