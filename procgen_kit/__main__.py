from procgen_kit.cli.main import main

main()
