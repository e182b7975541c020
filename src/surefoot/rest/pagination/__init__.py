"""Collections: ids, pages, sorting, filters, cursors and batches."""
