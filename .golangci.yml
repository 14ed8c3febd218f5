version: "2"

run:
  build-tags: [e2e]
  allow-serial-runners: true

linters:
  default: standard
  enable: [bodyclose, errorlint, exhaustive, gocritic, misspell, revive, unconvert]
  settings:
    exhaustive:
      default-signifies-exhaustive: true
  exclusions:
    # A name that explains itself needs no comment, and a failed Close or Print rarely has a remedy.
    presets: [comments, std-error-handling]

formatters:
  enable: [gofmt]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
