"""A fleet of replicas on Ray Serve, for `fleetwing serve` and `fleetwing run` alike.

The command's own process is the *driver*. It renders, tokenizes and routes, and reads no weights. A *replica*
is a process with one engine. An *attempt* is one replica's part of a request: a request has a second one when
it moves from a prefill replica to a decode replica, and another whenever its replica is lost.

    driver:   runtime -> fleet -> dispatcher (router) -> client
                                       commands |  ^ reports        (messages)
    replica:                deployment -> replica -> events

`session` and `placement` start Ray and divide its resources, for the edge/cloud split too, so they import
nothing above the back ends. Only `deployment` imports Ray as it loads.
"""
