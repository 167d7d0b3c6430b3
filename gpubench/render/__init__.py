"""Tables, Markdown, HTML and traces."""
