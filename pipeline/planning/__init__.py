"""From a workflow's nodes to a plan: stages, edges and tasks."""
