- id: distrepro-audit
  name: distrepro audit
  description: Look pinned versions up in the known bugs of distributed training.
  entry: distrepro audit
  language: python
  files: (^|/)(requirements[^/]*\.txt|requirements/[^/]+\.txt|(uv|poetry|pdm)\.lock|pylock(\.[^/]+)?\.toml|environment\.ya?ml)$
  require_serial: true
