have_server = false
