#!/usr/bin/env bash
# Installs a wheel, and then the last commit by its git URL, each into a bare environment, and runs
# the README's example there, away from the checkout.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

awk '/^```python/ {inside = 1; next} /^```/ && inside {exit} inside' "$root/README.md" > example.py
echo 'assert loss.item() < 0.01, loss' >> example.py
"$python" -m pip --quiet --disable-pip-version-check wheel --no-deps --wheel-dir . "$root"

for source in ./*.whl "git+file://$root"; do
  "$python" -m venv --clear bare
  bare/bin/pip --quiet --disable-pip-version-check install "$source"
  bare/bin/python -W error example.py  # a warning would mean that no kernel could be built
  bare/bin/mlx_optim --help >/dev/null
  echo "Installed and trained: $source"
done
