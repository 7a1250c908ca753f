data: Reber
