"""Every scheduling decision. Events and a timestamp go in and messages come out, with no tensor, socket or clock."""
