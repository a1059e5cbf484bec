"""The `uccl-bench` command. Its modules are not a public interface; the command line is."""
