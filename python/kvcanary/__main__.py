from kvcanary.cli import main

main()
