# An example workflow. Replace `./` with this repository and a commit, as in OWNER/agentnode@SHA.
name: fix
on:
  workflow_dispatch:
    inputs:
      prompt:
        description: What to ask the agent
        required: true
permissions:
  contents: read

jobs:
  agent:
    runs-on: ubuntu-latest
    outputs:
      key: ${{ steps.agent.outputs.key }}
      changed: ${{ steps.agent.outputs.files-changed }}
    steps:
      - uses: actions/checkout@v5
      - id: agent
        uses: ./
        with:
          prompt: ${{ inputs.prompt }}
          budget: "2"
        env:
          ANTHROPIC_API_KEY: ${{ secrets.ANTHROPIC_API_KEY }}
      - uses: actions/upload-artifact@v4
        with:
          name: turn
          path: ${{ steps.agent.outputs.results }}

  apply:
    needs: agent
    if: needs.agent.outputs.changed != '0'
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v5
        with:
          name: turn
          path: ${{ runner.temp }}/turn
      # Install agentnode here, from the same commit as the action.
      - env:
          KEY: ${{ needs.agent.outputs.key }}
        run: |
          agentnode receipt verify "$RUNNER_TEMP/turn/receipt.json" --key "$KEY" --patch "$RUNNER_TEMP/turn/changes.patch"
          agentnode apply "$RUNNER_TEMP/turn/changes.patch"
