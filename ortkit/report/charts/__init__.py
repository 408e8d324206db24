"""Charts as SVG that needs no script. matplotlib is imported only when one is drawn."""
