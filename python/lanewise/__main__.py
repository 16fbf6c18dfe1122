from lanewise._cli import main

raise SystemExit(main())
