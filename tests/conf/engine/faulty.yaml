name: faulty
_target_: fake_engines.Faulty
fault: none
