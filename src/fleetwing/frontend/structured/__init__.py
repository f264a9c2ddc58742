"""Structured output: the guides that limit or force the tokens which the engine samples.

`compiler` turns a request's constraint and tools into llguidance grammars, and `grammar_guides` enforces
those. On the way, `json_schema` rewrites a schema, with `patterns` and `lookahead` for its regexes, and
`gbnf` and `lexemes` translate llama.cpp's grammars. `calls` has the rules of tool calls, `parameters` those
of arguments that are not JSON, from a schema's `branches`, and `lark_rules` collects them. `unique_items`
enforces the one keyword that no grammar can. `guides` has those that need no grammar, and so no llguidance.
"""
