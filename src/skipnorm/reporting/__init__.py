"""From run folders to tables, figures and a page. Nothing here imports torch."""
