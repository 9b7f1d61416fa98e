"""Users' functions, which may read globals, attributes and arrays that change between calls.

`jax.jit` would go on using the values that a function read when it was first traced. The rule here
is that a call sees what its functions compute at the time of the call, and that a result does not
change afterwards. So each call traces them again, and programs are keyed on those traces.
"""
