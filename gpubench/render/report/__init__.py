"""The HTML report: each section is a file that turns cases into blocks, and page.py joins them."""
