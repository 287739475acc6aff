from recloop.bench.cli.main import main

main()
