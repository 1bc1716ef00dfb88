from moeroute.cli import app

app(prog_name="moeroute")
