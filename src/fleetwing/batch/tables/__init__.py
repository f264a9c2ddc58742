"""A table in, the same table with answers out.

`formats` reads a file or a folder into a `Table`. A `RowTemplate` picks the cells that the prompt names, and
a `Plan` keeps them on disk, where equal rows fall together and the others are sorted by prefix. `run` gives
them to the batch runner, and each answer to the plan and the `TableJournal`. `columns` turns the answers into
cells, and `formats` writes them beside the table's own. No step holds the table in memory.
"""
