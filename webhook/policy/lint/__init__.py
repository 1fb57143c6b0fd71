"""Valid policies that cannot do what their author meant: the warnings of `usher check`. No I/O."""
