name: agentnode
description: Run an AI agent on the checkout in a sealed container, and get a patch and a signed receipt

inputs:
  prompt:
    description: What to ask the agent
    required: true
  agent:
    description: claude, codex, aider, vibe, mini or openhands; or gemini or opencode, which are untested
    default: claude
  policy:
    description: A policy's name, or a file that the change under test can't edit. Without one, it is ci
  budget:
    description: The most to spend, in US dollars. Without this or a policy, it is 5
  allow:
    description: Hosts and presets that the agent may reach, with commas, spaces or line breaks between
  check:
    description: A shell command that tests the agent's changes. The step fails unless it passes
  attempts:
    description: How many times to try, side by side and under the one budget. It needs a check
  protect:
    description: Paths that the agent may not change, as in .gitignore, one to a line. It needs a check
  image:
    description: REPO@sha256:DIGEST. Without one, the agent's image is built
  directory:
    description: The workspace, if it is not the policy's or the checkout
  signing-key:
    description: An Ed25519 private key in PEM, for the receipt. Without one, the job makes its own

outputs:
  outcome:
    description: exited, limit, refused or failed
    value: ${{ steps.turn.outputs.outcome }}
  exit-code:
    description: The agent's exit status, if it ran
    value: ${{ steps.turn.outputs.exit_code }}
  cost-usd:
    description: What its model calls cost, if that is known
    value: ${{ steps.turn.outputs.cost_usd }}
  files-changed:
    description: How many files it added, modified or deleted
    value: ${{ steps.turn.outputs.files_changed }}
  check:
    description: passed or failed, if there was a check
    value: ${{ steps.turn.outputs.check }}
  results:
    description: The directory with changes.patch, receipt.json and answer.txt
    value: ${{ steps.turn.outputs.results }}
  key:
    description: The public key that verifies the receipt
    value: ${{ steps.turn.outputs.key }}

runs:
  using: composite
  steps:
    - shell: bash
      run: '"$GITHUB_ACTION_PATH/ci/install.sh"'
      env:
        RELEASE_URL: ${{ github.server_url }}/${{ github.action_repository }}/releases/download/${{ github.action_ref }}
    - id: turn
      shell: bash
      run: '"$GITHUB_ACTION_PATH/ci/step.sh"'
      env:
        INPUT_PROMPT: ${{ inputs.prompt }}
        INPUT_AGENT: ${{ inputs.agent }}
        INPUT_POLICY: ${{ inputs.policy }}
        INPUT_BUDGET: ${{ inputs.budget }}
        INPUT_ALLOW: ${{ inputs.allow }}
        INPUT_CHECK: ${{ inputs.check }}
        INPUT_ATTEMPTS: ${{ inputs.attempts }}
        INPUT_PROTECT: ${{ inputs.protect }}
        INPUT_IMAGE: ${{ inputs.image }}
        INPUT_DIRECTORY: ${{ inputs.directory }}
        INPUT_SIGNING_KEY: ${{ inputs.signing-key }}
