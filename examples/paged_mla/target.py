import tilefuzz

tilefuzz.command("paged_mla", "./paged_mla", where={"dtype": ["bfloat16", "float32"]}, result_dtype="float32")
