"""A snapshot of the Python state that a step can use, to tell whether calling it changed any.

A fused step is called once or twice, not once per step. A counter that only matters at step 100
does not show in those calls' operations, but its increment shows here.

The snapshot walks from the step and its arguments. Code can get at a global, a closure's cell or
an attribute only by naming it, so the walk follows just the names in the bytecode that it has
reached, or every attribute once that code uses reflection. Containers and arrays are read whole.
What cannot be read (an iterator, a clock, an extension's object) is reported as `opaque`.

A static snapshot takes the names from whole functions, before the call. If that meets something
opaque or large, a lazy one is used instead. It follows the call with `sys.settrace`, and takes the
names from each line just before that line first runs. So a step pays nothing, and loses nothing,
for what it merely holds.

    snapshot    the interface, and the watching of lines
    objects     the walk: what to read of each kind of object
    variables   from code to the globals, cells and imports that it names
    attributes  from the attribute names in code to the values of those attributes
    findings    what the walk has read, and its comparison with the present
    paths       the ways to some of the objects that a snapshot has reached, to be followed again
    bytecode    the names that some code uses
    layouts     where the instances of a class keep their state
    readers     how to read the classes that are written in C
    libraries   whose code need not be read
"""
