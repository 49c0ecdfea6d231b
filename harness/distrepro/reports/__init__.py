"""Results in; terminal, Markdown, HTML, JSON and OSV out."""
