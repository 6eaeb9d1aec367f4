from phasetrace.integrations.verl_adapter import ForVerl as ForVerl  # TEMP
