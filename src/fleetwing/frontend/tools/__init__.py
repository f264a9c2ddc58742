"""Tool calling.

`formats` describes each way in which models write calls, and `detection` finds a chat template's. That one
description serves three users: the template, to show a model tools and past calls that it would leave out;
`structured/calls.py`, to force a well-formed call; and `parser`, which reads calls with the help of
`arguments`. `toolset` checks a request's tools.
"""
