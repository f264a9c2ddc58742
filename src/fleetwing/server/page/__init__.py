"""The chat page: its files in `static`, its `routes`, and the `renderer` that runs `markdown_tree` for it."""
