from uccl_bench.cli import main

main()
