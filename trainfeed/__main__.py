from trainfeed.cli import main

raise SystemExit(main())
