"""The state of a callable that keeps it in variables, as `repeat` finds it and hands it to a loop.

`scopes` lists the variables in reach, and `trial` calls the callable on copies to see which it
changes. `call` then makes it a step like any other: it binds those variables to the loop's state,
calls, reads them back, and leaves them as they were.
"""
