# An example pipeline, for a shell runner with Docker and agentnode, and a copy of step.sh in /opt/agentnode.
# Set ANTHROPIC_API_KEY as a masked variable, and PROMPT when you start the pipeline.
agent:
  variables:
    INPUT_PROMPT: $PROMPT
    INPUT_BUDGET: "2"
    INPUT_RESULTS: turn
  script:
    - /opt/agentnode/step.sh
  artifacts:
    when: always
    paths: [turn]
    reports:
      dotenv: turn/outputs.env

apply:
  needs: [agent]
  script:
    - test "$files_changed" != 0 || exit 0
    - agentnode receipt verify turn/receipt.json --key "$key" --patch turn/changes.patch
    - agentnode apply turn/changes.patch
