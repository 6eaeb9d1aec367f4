from phasetrace.integrations.trl_adapter import ForTRL as ForTRL  # TEMP
