"""The Ray actor that runs a broker, a replica or a supervisor."""
