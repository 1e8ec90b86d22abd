"""From study folders to one page, with the same content as Markdown, CSV and PNG."""
