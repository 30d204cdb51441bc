from headrace.worker.cli import main

main()
