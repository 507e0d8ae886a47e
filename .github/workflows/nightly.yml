# Needs a self-hosted runner labelled `hopper`. It stays off until the repository variable TMABENCH_HISTORY names a
# folder that the runner keeps between jobs: an absolute path outside the workspace, which each checkout cleans.
name: nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      accept:
        description: A case whose change is to be accepted, or "machine"
      reason:
        description: Why

permissions:
  contents: read

concurrency: nightly

jobs:
  nightly:
    if: vars.TMABENCH_HISTORY != ''
    runs-on: [self-hosted, hopper]
    timeout-minutes: 120
    env:
      STUDY: ${{ vars.TMABENCH_STUDY || 'configs/llama-3-8b.toml' }}
      HISTORY: ${{ vars.TMABENCH_HISTORY }}
      ACCEPT: ${{ inputs.accept }}
      REASON: ${{ inputs.reason }}
    steps:
      - uses: actions/checkout@v4
      - name: Install
        run: make install
      - name: Time and judge
        run: |
          export PATH="$PWD/.venv/bin:$PATH"
          nightly/run "$STUDY" "$HISTORY" out ${ACCEPT:+--accept "$ACCEPT" --reason "$REASON"}
      - name: Summarise
        if: always()
        run: if [ -f out/summary.md ]; then cat out/summary.md >>"$GITHUB_STEP_SUMMARY"; fi
      - name: Keep the reports
        if: always()
        uses: actions/upload-artifact@v4
        with:
          name: reports
          path: out
      - name: Keep a copy of the history
        if: always()
        uses: actions/upload-artifact@v4
        with:
          name: history
          path: ${{ vars.TMABENCH_HISTORY }}
          retention-days: 14
